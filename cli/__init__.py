"""The streamblr command. Modules here import the library inside their commands, so --help starts fast."""
