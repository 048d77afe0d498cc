"""A small trained video model that ships in the package."""
