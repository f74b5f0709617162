"""The parts of a paper's table: its rows, costs, quoted rows and caption."""
