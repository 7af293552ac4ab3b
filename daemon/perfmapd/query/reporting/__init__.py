"""The parts of `report`: what tells its rows apart, their shares, and what it says of losses."""
