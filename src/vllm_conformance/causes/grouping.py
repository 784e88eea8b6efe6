def causes_in(reports):
    return []
