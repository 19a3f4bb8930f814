"""Names to encodings: PMUs, event syntax, catalogs and metric formulas."""
