"""What daemons do among themselves: find each other, agree on an order, and move data."""
