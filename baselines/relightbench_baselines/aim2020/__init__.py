"""The entries of the AIM 2020 relighting challenge."""
