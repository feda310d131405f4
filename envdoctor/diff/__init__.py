"""What differs between two snapshots, riskiest first."""
