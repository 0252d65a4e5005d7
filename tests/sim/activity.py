"""Tells the simulated driver when a card is busy, so that its utilization follows the timeline."""

import os
from math import inf

from tests.sim import driver as sim


def activity_of(uuid):
    """Call it as the device gets its context. Until then, the driver gives the card's constant."""
    path = os.environ.get("SIM_NVML_STATE", "")
    cards = [sim.uuid(card) for card in range(sim.MAX_CARDS)]
    if os.path.exists(path) and uuid in cards:
        return Activity(sim.Driver(path), cards.index(uuid))
    return Unseen()


class Activity:
    def __init__(self, driver, card):
        self._driver = driver
        self._card = card
        self._span = None
        self._end = -inf
        driver.forget_spans(card)
        driver.set_card(card, has_context=1)

    def busy(self, start, end):
        """Work that follows other work with no gap only lengthens the latest span."""
        if start > self._end:
            self._span = self._driver.begin_span(self._card, start)
        self.idle_from(end)

    def idle_from(self, end):
        self._end = end
        self._driver.end_span(self._span, end)

    def show_time(self, time):
        """Each rank has a virtual clock of its own, so each card needs one too."""
        self._driver.set_card(self._card, own_now=time)


class Unseen:
    """For a device that no simulated driver knows as a whole card."""

    def busy(self, start, end):
        pass

    def idle_from(self, end):
        pass

    def show_time(self, time):
        pass
