"""From problems to experiences: single replies, environments, tools and users' workflows."""
