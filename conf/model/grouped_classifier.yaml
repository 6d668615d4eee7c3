_target_: instep.Constrained
objective: loss
model:
  _target_: instep.examples.fairness.GroupedClassifier
