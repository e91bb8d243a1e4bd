data: {path: text.tsv}
encoder: {type: text, hidden: 16}
decoder: {type: lstm, hidden: 16}
train: {steps: 300, dropout: 0, device: cpu, precision: fp32}
