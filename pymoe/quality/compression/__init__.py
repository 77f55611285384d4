"""The best file for a budget: what each matrix meets, what its errors cost, and how to share out bits and experts."""
