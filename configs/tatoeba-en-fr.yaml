# English to French on Tatoeba's sentence pairs, as manythings.org/anki exports them.
data:
  path: ${CONDGEN_DATA}/tatoeba/fra.txt.gz
  format: tsv
  header: false
  source: 1
  target: 2
  split: {dev: 1000, test: 1000}    # a sentence with several translations has them all as references
encoder: text
decoder: {type: lstm, hidden: 256}
train: {minutes: 2}
