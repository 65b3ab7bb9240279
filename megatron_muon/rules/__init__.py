"""The mathematics, on whole tensors.

M ← β·M + (1−β)·G
D ← M                        with Nesterov: (1−β)·G + β·M
for each m×n block B of D:
    U ← NS(B / ‖B‖_F)        if t mod K = 0     (refresh step)
    U ← γ · RowNorm(B)       otherwise          (row step)
W ← (1 − lr·wd)·W − lr · extra · scale(m, n) · U
"""
