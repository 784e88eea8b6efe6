"use strict";

function figure(value) {
  if (typeof value !== "number") return String(value ?? "not finite");
  if (Number.isInteger(value)) return String(value);
  return Math.abs(value) < 1e-3 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function linearTicks(peak, smallestStep = 0) {
  const unit = 10 ** Math.floor(Math.log10(peak / 5));
  const step = Math.max(smallestStep, unit * [1, 2, 5, 10].find((factor) => peak / (unit * factor) <= 5));
  return Array.from({ length: Math.ceil(peak / step) + 1 }, (_, index) => index * step);
}

// Maps an error to 0..1. Logarithmic where a linear axis would flatten the limit onto zero.
function errorAxis(values, limit) {
  const peak = values.reduce((most, value) => Math.max(most, value ?? 0), limit ?? 0) || 1;
  if (!(limit > 0) || peak <= 20 * limit) {
    const ticks = linearTicks(peak * 1.05);
    return { ticks, height: (value) => Math.max(0, value) / ticks.at(-1) };
  }
  const low = Math.floor(Math.log10(limit)) - 2;
  const stride = Math.ceil((Math.log10(peak) - low) / 5);
  const strides = Math.ceil((Math.log10(peak) - low) / stride);
  return {
    ticks: Array.from({ length: strides + 1 }, (_, index) => 10 ** (low + index * stride)),
    height: (value) => (value > 10 ** low ? (Math.log10(value) - low) / (strides * stride) : 0),
  };
}

function errorPlot({ x: xLabel = "position", y: yLabel = "error", limit, values }) {
  const [left, right, top, bottom] = [58, 590, 30, 180];
  const axis = errorAxis(values, limit);
  const last = Math.max(1, values.length - 1);
  const x = (position) => left + ((right - left) * position) / last;
  const y = (value) => bottom - (bottom - top) * axis.height(value);
  const label = (text, atX, atY, anchor, style = "") =>
    shape("text", { x: atX, y: atY, "text-anchor": anchor, class: style }, String(text));
  const rule = (value, style) => shape("line", { x1: left, x2: right, y1: y(value), y2: y(value), class: style });

  const plot = shape("svg", { class: "plot", viewBox: "0 0 600 216", role: "img", "aria-label": `${yLabel} by ${xLabel}` });
  plot.append(label(yLabel, 0, 12, "start"), label(xLabel, (left + right) / 2, 212, "middle"));
  for (const tick of axis.ticks) plot.append(rule(tick, "grid"), label(figure(tick), left - 8, y(tick) + 4, "end"));
  for (const tick of linearTicks(last, 1)) if (tick <= last) plot.append(label(tick, x(tick), bottom + 16, "middle"));

  // "h0" leaves a dot where a value has no finite neighbour.
  const steps = values.map((value, at) =>
    value === null ? "" : `${at && values[at - 1] !== null ? "L" : "M"}${x(at).toFixed(1)} ${y(value).toFixed(1)}h0`);
  plot.append(shape("path", { class: "error", d: steps.join("") }));
  if (limit !== null) plot.append(rule(limit, "limit"));
  const legend = [values.includes(null) && "× not finite", limit !== null && `- - limit ${figure(limit)}`];
  plot.append(label(legend.filter(Boolean).join("\u2003"), right, 12, "end", "limit-label"));
  values.forEach((value, at) => {
    if (value === null) plot.append(label("×", x(at), top - 3, "middle", "not-finite"));
    else if (limit !== null && value > limit) {
      const hint = shape("title", {}, `${figure(value)} at ${at}`);
      plot.append(shape("circle", { class: "over", cx: x(at), cy: y(value), r: 2.5 }, hint));
    }
  });
  return plot;
}
