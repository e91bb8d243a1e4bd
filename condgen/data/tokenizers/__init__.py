"""The built-in tokenizers: subwords, words and characters."""
