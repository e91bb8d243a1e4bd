"""Many runs, and what can be said of the differences between them."""
