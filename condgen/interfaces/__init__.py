"""What plugins implement and the core relies on. The reader, metric and preset modules need no torch.

Shape letters: B inputs, S source positions, T target positions, K hypotheses for each input,
D memory width, H hidden width, V vocabulary size.
"""
