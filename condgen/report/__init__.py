"""Pages and plots that show what a model does."""
