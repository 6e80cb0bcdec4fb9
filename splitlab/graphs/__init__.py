"""See an autograd graph: a snapshot of plain data, folded into a view, written as text, SVG or DOT."""
