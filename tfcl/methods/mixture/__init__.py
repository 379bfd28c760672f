"""The adiabatic mixture, the default method. See docs/mixture.md."""
