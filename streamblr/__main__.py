"""`python -m streamblr` is the streamblr command."""

from importlib import import_module

if __name__ == "__main__":
    import_module("streamblr.cli.main").main()
