"""What both engines send between ranks, besides weights and their gradients."""
