// What each colour means, wherever it appears.

// The five parts of a price, in the order of a `split`.
export const PARTS = [
  { title: "MXU", colour: "#3b6fb6" },
  { title: "Memory", colour: "#e8923a" },
  { title: "ICI", colour: "#3f9b63" },
  { title: "DCN", colour: "#8e5fbf" },
  { title: "Host", colour: "#a9793f" },
];
export const [MXU, MEMORY, ICI, DCN, HOST] = PARTS.map((part) => part.colour);
export const VECTOR = "#f2c078";
export const RED = "#d62828";
export const GREY = "#8a96a6";
export const PALE = "#d9dee6";
export const SERIES = ["#2a8c99", "#d17aa6", "#c9a227", "#5b7fd6", "#d9694a", "#7fae4e"];

export const BOUNDS = {
  mxu: { title: "MXU", colour: MXU },
  memory: { title: "HBM", colour: MEMORY },
  vector: { title: "vector unit", colour: VECTOR },
  ici: { title: "ICI", colour: ICI },
  dcn: { title: "DCN", colour: DCN },
  host: { title: "host", colour: HOST },
};

export const partsOf = (split) => PARTS.map((part, index) => ({ ...part, amount: split[index], isAlwaysListed: true }));

export function isDark(colour) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue < 160;
}
