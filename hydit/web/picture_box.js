// A box for input pictures, with a brush if `settings.paints`. See picture_inputs.py for its value.
// Gradio runs this with `element`, `props`, `trigger`, `upload` and `watch`, and picture_inputs.py adds `settings`.
const words = settings.words
const make = (tag, attributes, ...children) => {
    const made = Object.assign(document.createElement(tag), attributes)
    made.append(...children)
    return made
}
const button = (text, onclick) => make('button', {type: 'button', onclick}, text)
const read = () => JSON.parse(props.value || '{"paths": [], "strokes": []}')

const chooser = make('input', {type: 'file', multiple: settings.most > 1, hidden: true})
const shown = make('div', {className: 'shown'})
const fault = make('p', {className: 'fault', role: 'alert'})
const arriving = make('p', {className: 'arriving', role: 'status', hidden: true}, words.arriving, make('progress', {}))
const brush = make('input', {type: 'range', min: 1, max: 30, value: 8})
const tools = make(
    'div',
    {className: 'tools'},
    make('label', {}, words.brush, brush),
    button(words.undo, undo),
    button(words.erase, erase),
)
const opener = button(words.choose, () => chooser.click())
const box = make('div', {className: 'picture-box', tabIndex: 0}, make('p', {}, words.title), shown, tools, opener, arriving, fault, chooser)
element.after(box)  // Gradio redraws what is inside `element`.

function write(value) {
    props.value = value.paths.length ? JSON.stringify(value) : ''
    render()
    trigger('change')
}

const erased = []  // The strokes that each press of Erase all took away, from the picture that is shown.

function erase() {
    if (read().strokes.length) erased.push(read().strokes)
    write({...read(), strokes: []})
}

function undo() {
    const {strokes} = read()
    write({...read(), strokes: strokes.length ? strokes.slice(0, -1) : erased.pop() ?? []})
}

// A press of Generate waits for all of `window.hyditUploads`. Each says whether its pictures arrived.
window.hyditUploads ??= new Set()
let openUploads = 0

async function take(files) {
    const uploading = send(files)
    window.hyditUploads.add(uploading)
    openUploads += 1
    arriving.hidden = false
    await uploading
    window.hyditUploads.delete(uploading)
    openUploads -= 1
    arriving.hidden = !openUploads
}

async function send(files) {
    fault.textContent = ''
    for (const file of files) {
        try {
            if (settings.most > 1 && read().paths.length >= settings.most) throw words.too_many
            if (file.size > settings.max_bytes) throw words.too_large
            const {path} = await upload(file)
            const reply = await fetch(previewOf(path))
            if (!reply.ok) throw await reply.text()
            write({paths: [...(settings.most > 1 ? read().paths : []), path], strokes: []})
            trigger('upload')
        } catch (error) {
            fault.textContent = typeof error === 'string' ? error : words.lost
        }
    }
    return !fault.textContent
}

const previewOf = path => `preview?${new URLSearchParams({path})}`

function figureOf(path, place) {
    const image = make('img', {src: previewOf(path), alt: '', onerror: () => fault.textContent = words.expired})
    const frame = make('div', {className: 'frame'}, image)
    if (settings.paints) image.onload = () => frame.append(canvasOver(image))
    const remove = button(words.remove, () => {
        fault.textContent = ''
        write({paths: read().paths.filter((_, index) => index !== place), strokes: []})
        if (!read().paths.length) trigger('clear')
    })
    return make('figure', {}, frame, remove)
}

function canvasOver(image) {
    const canvas = make('canvas', {width: image.naturalWidth, height: image.naturalHeight})
    let stroke = null
    const extend = event => {
        const frame = canvas.getBoundingClientRect()
        const x = Math.round((event.clientX - frame.left) * canvas.width / frame.width)
        const y = Math.round((event.clientY - frame.top) * canvas.height / frame.height)
        if (stroke.length > 1 && Math.hypot(x - stroke.at(-2), y - stroke.at(-1)) < stroke[0] / 8) return
        stroke.push(x, y)
        paint(canvas, [...read().strokes, stroke])
    }
    const discard = () => {
        stroke = null
        paint(canvas, read().strokes)
    }
    canvas.onpointerdown = event => {
        if (!event.isPrimary || event.button) return discard()  // A second finger means a zoom.
        canvas.setPointerCapture(event.pointerId)
        stroke = [Math.ceil(brush.value / 100 * Math.max(canvas.width, canvas.height))]
        extend(event)
    }
    canvas.onpointermove = event => stroke && event.isPrimary && extend(event)
    canvas.onpointercancel = discard
    canvas.onlostpointercapture = () => {
        if (stroke) write({...read(), strokes: [...read().strokes, stroke], size: [canvas.width, canvas.height]})
        stroke = null
    }
    paint(canvas, read().strokes)
    return canvas
}

function paint(canvas, strokes) {
    const pen = canvas.getContext('2d')
    pen.clearRect(0, 0, canvas.width, canvas.height)
    for (const [lineWidth, ...points] of strokes) {
        Object.assign(pen, {lineWidth, lineCap: 'round', lineJoin: 'round', strokeStyle: '#ff4fd8'})
        pen.beginPath()
        pen.moveTo(points[0], points[1])
        for (let index = 0; index < points.length; index += 2) pen.lineTo(points[index], points[index + 1])
        pen.stroke()
    }
}

function render() {
    const {paths, strokes} = read()
    if (shown.dataset.paths !== JSON.stringify(paths)) {
        shown.replaceChildren(...paths.map(figureOf))
        erased.length = 0
    }
    shown.dataset.paths = JSON.stringify(paths)
    shown.querySelectorAll('canvas').forEach(canvas => paint(canvas, strokes))
    tools.hidden = !(settings.paints && paths.length)
}

chooser.onchange = () => {
    take([...chooser.files])
    chooser.value = ''
}
box.ondragover = event => event.preventDefault()
box.ondrop = box.onpaste = event => {
    event.preventDefault()
    take([...(event.dataTransfer ?? event.clipboardData).files])
}
watch('value', render)
render()
