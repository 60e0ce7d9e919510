// Unpacks the run's data, as page_data.py and page_programs.py wrote it.

function gunzip(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function numbers(packed) {
  const planes = new Uint8Array(await gunzip(packed).arrayBuffer());
  const count = planes.length / 8;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 8; plane++) {
    for (let i = 0; i < count; i++) bytes[8 * i + plane] = planes[plane * count + i];
  }
  return new Float64Array(bytes.buffer);
}

// A column of numbers becomes an array. One of texts has `choices`, each row's `index`, and `at(row)`.
async function table(packedColumns) {
  const columns = {};
  for (const [name, { packed, choices }] of Object.entries(packedColumns)) {
    const values = await numbers(packed);
    columns[name] = choices ? { choices, index: values, at: (row) => choices[values[row]] } : values;
  }
  return { ...columns, count: columns.start_ns.length };
}

export const run = await gunzip(document.getElementById("data").textContent).json();
export const events = await table(run.events);
export const steps = await table(run.steps);
