_target_: instep.examples.detector.Detector
width: 16
