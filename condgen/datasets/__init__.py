"""What a new project begins with: public corpora, a first configuration, and a schema for editors."""
