"""One generation on several ranks: their groups, where each family is split, and the exchange around attention."""
