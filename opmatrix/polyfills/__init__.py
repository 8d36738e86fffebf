"""Rules that make operators work under function transforms: one file for each family, and `switch.polyfill`."""
