"""Real sites on separate machines. Only `fedkin.deploy.flower` knows how messages travel."""
