"""From named values to rows of numbers: settings, formulas, kinds, levels and times."""
