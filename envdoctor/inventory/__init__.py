"""Facts from files alone. Every `collector` in a module of this package is run; none learns which source it reads."""
