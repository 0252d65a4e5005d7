"""What the hang watch asks of CUDA's runtime. It runs on another thread, so it changes no timeline."""


def runtime_class(gpu):
    class Runtime:
        def __init__(self, device_index):
            self._timeline = gpu.timeline(device_index)
            self._own_event_at = 0.0

        def has_passed(self, event):
            return not self._waits_for_a_rank() if event._held else event.at <= gpu.clock.now()

        def queue_own_event(self):
            self._own_event_at = self._timeline.busy_until

        def has_own_event_passed(self):
            return self._own_event_at <= gpu.clock.now() and not self._waits_for_a_rank()

        def _waits_for_a_rank(self):
            return not all(meeting.arrival.is_known() for meeting in self._timeline.meetings.copy())

        def close(self):
            pass

    return Runtime
