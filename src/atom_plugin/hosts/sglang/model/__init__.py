"""Our model and attention, as SGLang wants them to look."""
