// TeX's names for characters.

/** Builds a table from "name character name character ...". */
function table(text) {
  return new Map([...text.matchAll(/(\S+) (\S+)/g)].map(([, name, sign]) => [name, sign]));
}

export const LETTERS = table(`
  alpha α  beta β  gamma γ  delta δ  epsilon ϵ  varepsilon ε  zeta ζ  eta η  theta θ  iota ι
  kappa κ  lambda λ  mu μ  nu ν  xi ξ  pi π  rho ρ  sigma σ  tau τ  upsilon υ  phi ϕ  varphi φ
  chi χ  psi ψ  omega ω  Gamma Γ  Delta Δ  Theta Θ  Lambda Λ  Xi Ξ  Pi Π  Sigma Σ  Phi Φ  Psi Ψ
  Omega Ω  infty ∞  partial ∂  nabla ∇  hbar ℏ  ell ℓ  emptyset ∅  % %  $ $  # #  & &  _ _`);

export const OPERATORS = table(`
  times ×  cdot ⋅  div ÷  pm ±  mp ∓  ast ∗  circ ∘  oplus ⊕  otimes ⊗  le ≤  leq ≤  ge ≥  geq ≥
  ne ≠  neq ≠  ll ≪  gg ≫  lt <  gt >  approx ≈  equiv ≡  sim ∼  simeq ≃  cong ≅  propto ∝  in ∈
  notin ∉  subset ⊂  subseteq ⊆  supset ⊃  supseteq ⊇  cup ∪  cap ∩  setminus ∖  forall ∀
  exists ∃  neg ¬  land ∧  wedge ∧  lor ∨  vee ∨  to →  rightarrow →  leftarrow ←  mapsto ↦
  leftrightarrow ↔  Rightarrow ⇒  Leftarrow ⇐  Leftrightarrow ⇔  implies ⟹  iff ⟺  mid ∣
  parallel ∥  perp ⊥  top ⊤  angle ∠  triangle △  therefore ∴  prime ′  dots …  ldots …  cdots ⋯
  vdots ⋮  ddots ⋱  langle ⟨  rangle ⟩  lfloor ⌊  rfloor ⌋  lceil ⌈  rceil ⌉  lvert |  rvert |
  { {  } }  | ‖  int ∫  iint ∬  oint ∮  bmod mod  mod mod`);

/** The operators whose limits go above and below. */
export const SUMS = table("sum ∑  prod ∏  bigcup ⋃  bigcap ⋂  lim lim  max max  min min  sup sup");

export const FUNCTIONS = new Set(
  "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp det gcd deg arg".split(" "),
);

export const ACCENTS = table("hat ^  bar ¯  overline ¯  vec →  tilde ~  dot ˙  ddot ¨");

export const SPACES = table(", 0.17em  : 0.22em  ; 0.28em  ! 0  quad 1em  qquad 2em").set(" ", "0.25em");

export const DOUBLE_STRUCK = table("C ℂ  E 𝔼  N ℕ  P ℙ  Q ℚ  R ℝ  Z ℤ");

/** Each environment's left and right bracket. */
export const ENVIRONMENTS = table(
  "pmatrix ()  bmatrix []  vmatrix ||  cases {.  matrix ..  aligned ..  align ..  align* ..",
);
