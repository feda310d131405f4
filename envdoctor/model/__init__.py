"""What envdoctor knows and says, as frozen dataclasses. `codec` holds their JSON."""
