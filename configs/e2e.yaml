# Restaurant descriptions from attributes: the E2E NLG Challenge (Novikova et al., 2017).
data:
  source: mr
  target: ref
  train: ${CONDGEN_DATA}/e2e/trainset.csv.gz
  dev: ${CONDGEN_DATA}/e2e/devset.csv.gz
  test: ${CONDGEN_DATA}/e2e/testset_w_refs.csv.gz
encoder:
  type: table
  substitute: [name, near]          # the data has only 34 names, which a model would learn by heart
decoder: {type: lstm, copy: true}
metrics:
  - {type: bleu, lowercase: true}   # as the challenge scored it
  - stated_values
  - invented_numbers
