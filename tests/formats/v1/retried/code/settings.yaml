rate: 1
