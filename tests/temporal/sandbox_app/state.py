"""Module-level state that methods and imported functions mutate."""

from collections import defaultdict

line_count = 0
labels = []
totals = defaultdict(list)
rates = {}


def increment_line_count():
    global line_count
    line_count += 1
    return line_count


def add_line():
    return increment_line_count()


class Cart:
    def add_label(self, label):
        labels.append(label)
        totals["labels"].append(label)

    @property
    def label_count(self):
        return len(labels) + len(totals["labels"])

    @classmethod
    async def add_line_async(cls):
        return add_line()

    def load_rates(self):
        rates["eu"] = 2

    def get_rate(self):
        return rates["eu"]
