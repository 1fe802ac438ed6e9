"""The operands, geometry and random bits that every back end shares."""
