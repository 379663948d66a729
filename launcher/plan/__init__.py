"""From a spec and facts about model, data and hardware to a plan and its ZeRO config."""
