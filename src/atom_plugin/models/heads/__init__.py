"""Draft heads: one block that predicts the token after next, from a target's hidden states."""
