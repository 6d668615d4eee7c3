_target_: instep.examples.volumes.VolumeEmbedder
width: 8
features: 32
