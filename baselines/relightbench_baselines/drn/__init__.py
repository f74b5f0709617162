"""Deep Relighting Networks (Wang et al., 2020), and the three ablations of its table 1."""
