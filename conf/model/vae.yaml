_target_: instep.Constrained
objective: distortion
model:
  _target_: instep.examples.vae.VAE
  hidden: 128
  latent: 8
