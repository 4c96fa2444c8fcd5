"""What the front and the workers share of the machine: folders, limits and the fault log."""
