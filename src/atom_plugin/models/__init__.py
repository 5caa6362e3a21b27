"""One short file per family. A model knows no host and no back end."""
