"""Downloads public corpora, and drafts a configuration for a user's own files."""
