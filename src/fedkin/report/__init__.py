"""Pages, tables and figures, made from what a folder holds."""
