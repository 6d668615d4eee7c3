rate:
  op: "<="
  bound: 5.0   # nats
  rule: ascent
  lr: 2e-2
  damping: 1.0
