"""What became of the drafts so far."""

from dataclasses import dataclass
from typing import Self


@dataclass
class DraftCounts:
    """A draft is the tokens that were proposed for one sequence in one step."""

    verified_by_position: list[int]
    accepted_by_position: list[int]

    @classmethod
    def zeros(cls, positions: int) -> Self:
        return cls([0] * positions, [0] * positions)

    @property
    def num_drafts(self) -> int:
        return self.verified_by_position[0]

    def copy(self) -> "DraftCounts":
        return DraftCounts(list(self.verified_by_position), list(self.accepted_by_position))

    def add(self, proposed: int, accepted: int) -> None:
        """Counts one draft of `proposed` tokens, which a step has verified."""
        for position in range(proposed):
            self.verified_by_position[position] += 1
            self.accepted_by_position[position] += position < accepted

    def totals(self) -> dict[str, int]:
        """By vLLM's names. Drafts that no step had room to verify are not counted."""
        verified = sum(self.verified_by_position)
        return {
            "vllm:spec_decode_num_drafts": self.num_drafts,
            "vllm:spec_decode_num_draft_tokens": verified,
            "vllm:spec_decode_num_verified_tokens": verified,
            "vllm:spec_decode_num_accepted_tokens": sum(self.accepted_by_position),
        }

    def by_position(self) -> dict[str, list[int]]:
        """By vLLM's names."""
        return {
            "vllm:spec_decode_num_verified_tokens_per_pos": list(self.verified_by_position),
            "vllm:spec_decode_num_accepted_tokens_per_pos": list(self.accepted_by_position),
        }
