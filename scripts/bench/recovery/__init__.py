"""What failures cost, and what guarding against them does."""
