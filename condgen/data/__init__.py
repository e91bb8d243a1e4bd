"""From files to batches: readers, examples, splits, tokenizers, featurizers, storage and batching."""
