backends: []
seals:
  every: 0.1s
